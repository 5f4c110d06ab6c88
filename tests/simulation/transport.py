"""Stand-ins for Ray, the token socket and the slots' threads. The world picks which one that `is_ready` may `act`."""

from collections import deque

from tests.simulation.model import PAGE_BYTES
from warmslot.slot.transfers import Sleep


class Mailbox:
    """From one caller to one receiver: in order, but any time later."""

    speed = 1

    def __init__(self, name):
        self.name = name
        self.messages = deque()
        self.delivered = 0

    def post(self, receiver, *arguments):
        self.messages.append((receiver, arguments))

    def is_ready(self):
        return bool(self.messages)

    def act(self):
        receiver, arguments = self.messages.popleft()
        self.delivered += 1
        receiver(*arguments)

    @property
    def posted(self):
        return self.delivered + len(self.messages)

    def deliver_until(self, posted):
        while self.messages and self.delivered < posted:
            self.act()


class Tasks:
    """Runs generators one after another. Each yields what it waits for, or None just to let others go first."""

    speed = 1

    def __init__(self, name):
        self.name = name
        self.tasks = deque()
        self._condition = None

    def is_ready(self):
        return bool(self.tasks) and (self._condition is None or self._condition())

    def act(self):
        try:
            self._condition = next(self.tasks[0])
        except StopIteration:
            self.tasks.popleft()
            self._condition = None


class Worker(Tasks):
    def __init__(self, name, store, setup, commands, device):
        super().__init__(name)
        self.store = store
        self.buffer = memoryview(bytearray(setup.buffer_pages * PAGE_BYTES + setup.state_bytes))
        self.calls = Mailbox(f"{name} call")
        self._procedures = []
        self._commands = commands
        self._device = device

    def run(self, procedure):
        self._procedures.append(procedure)
        self.tasks.append(self._drive(procedure))

    def close(self):
        for procedure in self._procedures:
            procedure.close()
        if self.store:
            self.store.close()

    def ask(self, call):
        self._commands.deliver_until(self._commands.posted)
        answer = self._device.loop.ask(call)
        self._device.act()
        return answer.result()

    def _drive(self, procedure):
        answer = None
        while True:
            try:
                call = procedure.send(answer)
            except StopIteration:
                return
            answer = yield from self._call(call)

    def _call(self, call):
        if isinstance(call, Sleep):
            yield None
            return None
        answers, earlier_commands = [], self._commands.posted

        def arrive():
            self._commands.deliver_until(earlier_commands)
            answers.append(self._device.loop.ask(call))

        self.calls.post(arrive)
        yield lambda: answers and answers[0].done()
        return answers[0].result()


class _TurnOver(BaseException):
    pass


class DeviceThread:
    """The step loop's channel, which lets the loop go round once for each `act`. It sleeps when the loop would."""

    name, speed = "device", 1

    def __init__(self, on_news):
        self.loop = None
        self.receipts = []
        self.queue_news = on_news
        self._is_awake = self._is_in_turn = False

    def is_ready(self):
        return self._is_awake or bool(self.receipts)

    def act(self):
        try:
            self.loop.run()
        except _TurnOver:
            self._is_in_turn = False

    def wake(self):
        self._is_awake = True

    def queue_outputs(self, outputs):
        for output in outputs:
            self.queue_news(output)

    def exchange(self, *, wait):
        if self._is_in_turn:
            self._is_awake |= not wait
            raise _TurnOver
        receipts, self.receipts = self.receipts, []
        self._is_in_turn, self._is_awake = True, False
        return receipts
