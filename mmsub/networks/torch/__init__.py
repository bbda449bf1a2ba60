"""The parts of the trainer that import torch. Everything else imports them late."""
