"""`guard.fit`: Keras' own `fit`, with a training function that goes through the guard."""
