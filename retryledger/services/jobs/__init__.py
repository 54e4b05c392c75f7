"""Reading what happened to jobs, and operating on them."""
