"""What a consortium can run. Both ends learn from a job what may be asked."""
