"""Activation functions, Logit and Softmax."""
