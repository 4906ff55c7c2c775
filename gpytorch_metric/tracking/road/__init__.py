"""The parts for a street, in metres and seconds: the body and motion of road users, and their scene."""
