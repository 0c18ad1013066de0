"""Turns the step of one run into a fast program for many runs on one device."""
