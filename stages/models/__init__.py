"""The maths of the models. Every family is wired from the same blocks."""
