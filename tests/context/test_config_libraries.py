from tests.context.test_own_modules import write
from tests.support import run_script


def test_absl_flags_arrive(tmp_path):
    world = """
        from absl import flags
        from tests.support import Probe
        SIZE = flags.DEFINE_integer("size", 1, "", lower_bound=0)
        flags.DEFINE_list("goals", [], "")
        def make(): return Probe((SIZE.value, flags.FLAGS.goals, flags.FLAGS.level))
    """
    write(tmp_path, world=world)
    source = """
        import warnings, shmvec, world
        from absl import app, flags
        from tests.support import Probe
        FLAGS = flags.FLAGS
        LEVEL = flags.DEFINE_enum("level", "easy", ["easy", "hard"], "")

        def main(_):
            warnings.simplefilter("error", UserWarning)
            FLAGS.size += 1
            with shmvec.Pool([world.make, lambda: Probe((FLAGS.size, FLAGS.goals, LEVEL.value))]) as pool:
                print(*pool.get_attr("held"))

        app.run(main)
    """
    printed = run_script(source, tmp_path, arguments=["--size=6", "--goals=a,b", "--level=hard"])
    assert printed == "(7, ['a', 'b'], 'hard') (7, ['a', 'b'], 'hard')\n"


def test_gin_bindings_arrive(tmp_path):
    world = """
        import gin
        from tests.support import Probe
        @gin.configurable
        def terrain(roughness=0): return roughness
        @gin.configurable
        class Env(Probe):
            def __init__(self, size=gin.REQUIRED, ground=None, goals=()):
                super().__init__((size, ground, goals))
    """
    write(tmp_path, world=world)
    source = """
        import warnings, gin, shmvec, world
        from tests.support import Probe
        warnings.simplefilter("error", UserWarning)
        gin.constant("FAR", 99)

        @gin.configurable
        def make(speed=gin.REQUIRED):
            return Probe(speed)

        gin.parse_config([
            "SIZE = 5", "Env.size = %SIZE", "Env.ground = @rocky/terrain()", "rocky/terrain.roughness = 2",
            "Env.goals = [1, %FAR]", "make.speed = 3",
        ])
        gin.finalize()
        make().close()
        with shmvec.Pool([world.Env, make, make]) as pool:
            print(*pool.get_attr("held"))
    """
    assert run_script(source, tmp_path) == "(5, 2, [1, 99]) 3 3\n"
