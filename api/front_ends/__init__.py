"""Several front ends, each in a process of its own. The driver keeps the models and all that the front ends share."""
