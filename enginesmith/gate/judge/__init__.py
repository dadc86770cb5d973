"""Turns recorded answers and the reference's scores into checks that pass or fail."""
