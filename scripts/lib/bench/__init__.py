"""This package measures Flashpan's published figures.

Each is measured in turns with its baseline, so that noise hits both.
"""
