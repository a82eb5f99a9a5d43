"""The whole product in one run, on generated job candidates and a generated marketplace."""
