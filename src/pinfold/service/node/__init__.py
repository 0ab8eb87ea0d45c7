"""This machine: what it can be asked for, and the images and volumes that a sandbox starts with."""
