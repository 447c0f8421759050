"""How the yurt processes of one machine share its capacity."""
