"""What clients and servers must agree on."""
