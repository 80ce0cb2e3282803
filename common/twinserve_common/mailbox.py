import asyncio
from typing import Generic, TypeVar

_Message = TypeVar("_Message")


class Mailbox(Generic[_Message]):
    """Carries messages from any thread to the event loop that made it."""

    def __init__(self) -> None:
        self._event_loop = asyncio.get_running_loop()
        self._messages: asyncio.Queue[_Message] = asyncio.Queue()

    def put(self, message: _Message) -> None:
        self._event_loop.call_soon_threadsafe(self._messages.put_nowait, message)

    async def get(self) -> _Message:
        return await self._messages.get()
