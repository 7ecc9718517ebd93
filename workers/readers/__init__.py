"""Reading what clients bring, alike in routers and workers: images, adapters and grammars."""
