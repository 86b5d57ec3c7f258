// Node queues what a full pipe cannot take, loses the queue at exit, and lets it grow without bound.
for (const name of ['stdout', 'stderr']) {
  const original = Object.getOwnPropertyDescriptor(process, name);
  if (!original.get || !original.configurable) continue;
  Object.defineProperty(process, name, {
    ...original,
    get() {
      const stream = original.get.call(process);
      stream._handle?.setBlocking?.(true);
      Object.defineProperty(process, name, original);
      return stream;
    },
  });
}
