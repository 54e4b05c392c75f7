"""The shop: customers, their orders, and the webhooks that tell them."""
