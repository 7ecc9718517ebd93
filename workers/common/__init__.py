"""All that routers share with workers: messages, the link, clients' files, executors and logs."""
