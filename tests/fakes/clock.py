"""An event loop in which waiting takes no time."""

import asyncio
import selectors

import anyio


class _SkippingLoop(asyncio.SelectorEventLoop):
    """When nothing is ready, its clock jumps to the next timer."""

    def __init__(self):
        selector, self.now = selectors.DefaultSelector(), 0
        select = selector.select

        def skipping_select(timeout):
            if not (ready := select(0)):
                self.now += timeout
            return ready

        selector.select = skipping_select
        super().__init__(selector)

    def time(self):
        return self.now


def run_skipping(main):
    return anyio.run(main, backend_options={"loop_factory": _SkippingLoop})
