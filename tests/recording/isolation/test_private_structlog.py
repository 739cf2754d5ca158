"""Writing the log file changes no random stream."""

from support import python, write


def test_the_first_logged_call_leaves_random_numbers_as_they_are():
    program = """
        import random, sys, threading, optrace

        drawn = []

        def draw_in_another_thread(event, arguments):
            if event == "import" and arguments[0] == "structlog.dev" and not drawn:
                thread = threading.Thread(target=lambda: drawn.append(random.random()))
                thread.start()
                thread.join()

        sys.addaudithook(draw_in_another_thread)
        random.seed(0)
        optrace.op("f")(lambda: None)()
        import structlog
        print(drawn, random.random(), structlog.dev.rich is not None)
    """
    bare, logged = (python(write("program.py", program), GEN_CASE=mode, GEN_CASE_LOG="log.jsonl") for mode in (0, 3))
    assert logged.stdout == bare.stdout
