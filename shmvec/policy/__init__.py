"""What shmvec does with a policy of any kind: call it, look into it, copy it and fill it."""
