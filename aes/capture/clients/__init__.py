"""One adapter for each HTTP library. Each turns the library's request into a `capture.http.HttpCall`."""
