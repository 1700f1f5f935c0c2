"""The warden's function for each request of `stockade.wire`, marked with that request's `handler`."""
