"""A cluster of one, for one program: the head and an agent in a child process that ends when the program does."""

from shoal.agent.spawning import spawn_early


def main() -> None:
    spawn_early()  # it loads while the services do, which is most of the time to a program's first result

    from shoal.embedded.service import start
    from shoal.model.messages.services import EmbeddedOptions
    from shoal.wire.service import serve_as_child

    serve_as_child("cluster", start, EmbeddedOptions)
