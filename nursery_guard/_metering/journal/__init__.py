"""Recording replies at the meter, so that a rerun gets them again for free."""
