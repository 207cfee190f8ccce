"""How a picture and its masks are brought to a model's input, and its maps brought back."""
