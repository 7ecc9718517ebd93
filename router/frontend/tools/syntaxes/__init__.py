"""The few ways of writing calls. Each can write a call, read one, and give its grammar."""
