"""What a model uses to hand out work, and to get the results back."""
