from tests.support import run_script


def test_shared_tensors_are_shared_and_others_are_copied(tmp_path):
    source = """
        import shmvec, torch
        from tests.support import Probe
        opponent, own = torch.nn.Linear(1, 1).share_memory(), torch.zeros(100_000)

        def look(env):
            env.held[1][0] += 1
            return env.held[0].bias.item(), env.late.item(), env.held[1][0].item()

        with shmvec.Pool([lambda: Probe((opponent, own))] * 4, num_workers=2) as pool:
            late = torch.zeros(1).share_memory_()
            pool.set_attr("late", late)
            opponent.bias.data.fill_(3), late.fill_(4), own.fill_(9)
            print(set(pool.call("run", look)), own.is_shared())
            print(len(set(pool.call("run", lambda _: torch.rand(1).item()))))
    """
    assert run_script(source, tmp_path).splitlines() == ["{(3.0, 4.0, 1.0)} False", "4"]
