"""What the tests share: ways to call the product, and stand-ins for what surrounds it."""
