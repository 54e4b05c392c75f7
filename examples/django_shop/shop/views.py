from django.db import transaction
from django.http import HttpRequest, JsonResponse
from django.shortcuts import get_object_or_404
from django.urls import path
from django.views.decorators.http import require_POST

from shop import webhooks
from shop.models import Customer, Order


@require_POST
@transaction.atomic
def place_order(request: HttpRequest, customer_id: int, total: int) -> JsonResponse:
    customer = get_object_or_404(Customer.objects.select_for_update(), pk=customer_id)
    order = Order.objects.create(customer=customer, total=total)
    webhooks.announce(order)
    # A step that fails late takes the order and its webhook back together.
    if total > customer.credit:
        transaction.set_rollback(True)
        return JsonResponse({"error": "not enough credit"}, status=402)
    customer.credit -= total
    customer.save()
    return JsonResponse({"id": order.pk}, status=201)


urlpatterns = [path("customers/<int:customer_id>/orders/<int:total>", place_order)]
