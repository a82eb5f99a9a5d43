"""The compiled algorithms behind the policies. They take arrays and numbers only."""
