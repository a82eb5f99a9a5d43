"""The whole product in one run, on generated job candidates."""
