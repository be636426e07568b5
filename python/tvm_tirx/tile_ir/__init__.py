"""The tile program: whole-tile loads, dots, elementwise steps and stores in ordinary loops."""
