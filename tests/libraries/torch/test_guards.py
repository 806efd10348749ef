"""The guards need no PyTorch, so every Python runs these."""

import threading

from threadctx._libraries.torch.guards import Guards


def test_a_store_is_seen_after_python_has_specialised_it():
    class Config:
        def __init__(self):
            self.scale = 0

    def store(config, value):
        config.scale = value

    for config in [Config() for _ in range(3)]:
        for value in range(200):
            store(Config(), value)
            guards = Guards()
            guards.add_dict("config", vars(config))
            assert guards.first_change() is guards.first_change() is None
            store(config, value + 1)
            assert guards.first_change() == guards.first_change() == "config.scale"


def test_another_thread_may_change_what_is_being_checked():
    items, table, guards, is_done = [f"{n}a" for n in range(200)], {}, Guards(), threading.Event()
    table.update(zip(items, items))
    guards.add_list("items", items), guards.add_dict("table", table)

    def churn():
        while not is_done.is_set():
            for at in range(200):
                items[at] = table[f"{at}a"] = f"{at}a"  # equal, but a new object
            items.extend(items), items.__delitem__(slice(200, None))

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        assert {guards.first_change() for _ in range(20_000)} <= {None, "items"}
    finally:
        is_done.set()
        thread.join()
    assert guards.first_change() is None
