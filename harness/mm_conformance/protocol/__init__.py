"""What crosses a process boundary. It needs only NumPy, so any interpreter can take part."""
