"""Calibration of bare scores: the conformal rule and head, temperatures, curves and their solvers."""
