import tenacity

retry_policy = tenacity.retry(wait=tenacity.wait_fixed(60))
