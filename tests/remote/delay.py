"""A long line: `delay.py ADDRESS PORT ONWARD_PORT SECONDS` holds back what passes each way. Few kernels have netem."""

import asyncio
import contextlib
import sys


async def carry(reader, writer, seconds):
    loop, under_way = asyncio.get_running_loop(), asyncio.Queue(256)

    async def deliver():
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while (item := await under_way.get())[1]:
                await asyncio.sleep(item[0] - loop.time())
                writer.write(item[1])
                await writer.drain()

    delivering = asyncio.create_task(deliver())
    with contextlib.suppress(OSError):
        while data := await reader.read(1 << 20):
            await under_way.put((loop.time() + seconds, data))
    await under_way.put((0, b""))
    await delivering


async def main(address, port, onward, seconds):
    async def serve(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(address, onward)
        await asyncio.gather(carry(reader, far_writer, seconds), carry(far_reader, writer, seconds))

    server = await asyncio.start_server(serve, address, port)
    print(flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])))
