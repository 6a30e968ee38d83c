"""What all adapters share, so that none borrows from another."""
