"""Every dollar: prices, the meter that all model requests pass, its clients and its relay."""
