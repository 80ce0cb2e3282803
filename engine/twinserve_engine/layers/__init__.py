"""The blocks that models are made of. They compute and never communicate."""
