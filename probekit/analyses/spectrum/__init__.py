"""How many dimensions the activations take, and how a product's factors share them."""
