"""How averaged gradients become new weights: rules, schedules and gradient transforms."""
