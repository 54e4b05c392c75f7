from django.db import models


class Customer(models.Model):
    webhook_url = models.URLField()
    webhook_secret = models.CharField(max_length=100)
    credit = models.IntegerField(default=0)


class Order(models.Model):
    customer = models.ForeignKey(Customer, on_delete=models.CASCADE)
    total = models.IntegerField()
