"""WorkerSet. A `Worker` samples wherever it lives, and a `RemoteWorker` reaches one on either backend."""
