"""Turns results into what people and other systems read."""
