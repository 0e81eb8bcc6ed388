from cart import total


def test_an_empty_cart_is_free():
    assert total([]) == 0


def test_the_total_is_in_whole_cents():
    assert total([0.1, 0.2]) == 0.3
