// This kernel runs the cells of one JavaScript context. Usage: node --expose-internals -e THIS, with the
// control socket on descriptor 3. The protocol is that of python.py.
//
// Cells run on the main thread. A worker holds the socket and hears SIGINT, so it can stop a cell that never
// yields, and no line is ever cut short by that. The block keeps these names from the cells.
{
  // This function's text is the worker's whole program.
  const supervise = () => {
    const { parentPort: main } = require('node:worker_threads');
    const MAX_LINE = 32 * 1024 * 1024;
    // The main thread has this long to answer before it is taken to be stuck.
    const ANSWER_TIMEOUT_MS = 200;
    const socket = new (require('node:net').Socket)({ fd: 3, allowHalfOpen: true });
    const fields = [];
    let partial = [];
    let count = 0;
    let cell = null;
    let stopping = false;
    let inspector;
    let lastRequest = 0;
    let onAnswer;

    const wellFormed = (_, value) => (typeof value === 'string' ? value.toWellFormed() : value);
    const encode = (message) =>
      JSON.stringify(message, wellFormed).replace(
        /[\x7f-\uffff]/g,
        (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`,
      ) + '\n';

    // Encodes a cell's outcome, leaving out its JSON and then its text if the line would be too long.
    const encodeOutcome = (outcome) => {
      const notice = `[This result was left out: it is over ${MAX_LINE >> 20} MiB.]`;
      for (const change of [{}, { json: undefined }, { json: undefined, text: notice }]) {
        const message = { ...outcome, ...change };
        const line = (message.text?.length ?? 0) <= MAX_LINE && encode(message);
        if (line && line.length <= MAX_LINE) return line;
      }
    };

    // Ends the current cell if it is done, and starts the next if its whole request has arrived.
    const advance = () => {
      if (stopping) return;
      if (cell?.done) {
        const outcome = cell.outcome ? encodeOutcome(cell.outcome) : '';
        socket.write(outcome + encode({ type: 'end', id: cell.id }));
        cell = null;
      }
      if (cell || fields.length < 3 || fields.length < Number(fields[1]) + 3) return;
      const [id, , ...variables] = fields.splice(0, Number(fields[1]) + 3);
      const code = variables.pop();
      cell = { id };
      count++;
      const opening = [
        { type: 'begin', id },
        { type: 'number_of_executions', execution_count: count },
      ];
      socket.write(opening.map(encode).join(''));
      main.postMessage({ code, variables, count });
    };

    // Asks the main thread to abandon its cell, and resolves to whether it answered in time.
    const askToStop = () =>
      new Promise((resolve) => {
        onAnswer = () => resolve(true);
        main.postMessage({ interrupt: ++lastRequest });
        setTimeout(resolve, ANSWER_TIMEOUT_MS, false);
      });

    // Stops the running cell, through the inspector if the main thread does not yield.
    const interrupt = async () => {
      if (!cell || stopping) return;
      stopping = true;
      while (!(await askToStop())) {
        if (!inspector) {
          inspector = new (require('node:inspector').Session)();
          inspector.connectToMainThread();
        }
        await new Promise((resolve) => inspector.post('Runtime.terminateExecution', resolve));
      }
      stopping = false;
      advance();
    };

    // Workers are not given `process.on('SIGINT')`.
    process.noDeprecation = true;
    const signal = new (process.binding('signal_wrap').Signal)();
    signal.onsignal = interrupt;
    signal.start(require('node:os').constants.signals.SIGINT);

    main.on('message', ({ answer, outcome }) => {
      if (answer === lastRequest) onAnswer();
      if (answer || !cell) return;
      Object.assign(cell, { done: true, outcome });
      advance();
    });
    socket.on('data', (chunk) => {
      for (let end; (end = chunk.indexOf(0)) >= 0; chunk = chunk.subarray(end + 1)) {
        fields.push(Buffer.concat([...partial, chunk.subarray(0, end)]).toString());
        partial = [];
      }
      partial.push(chunk);
      // Signals are handled after reads, and one sent before this request is not meant for it.
      setImmediate(advance);
    });
    for (const event of ['end', 'error']) {
      socket.on(event, () => {
        main.postMessage({ exit: true });
        setTimeout(() => process.kill(process.pid, 'SIGKILL'), 5 * ANSWER_TIMEOUT_MS);
      });
    }
  };

  // Cells may declare these names for themselves.
  const { process, require, setImmediate, eval: evaluate, globalThis: globals } = globalThis;
  const { inspect, types } = require('node:util');
  const MAX_ERROR_TEXT = 1024 * 1024;
  // Parsers of JSON refuse much deeper nesting.
  const MAX_DEPTH = 100;

  process.on('SIGINT', () => {});
  const supervisor = new (require('node:worker_threads').Worker)(`(${supervise})()`, { eval: true });
  const acorn = require('internal/deps/acorn/acorn/dist/acorn');
  process.execArgv = [];

  // Stopping a callback midway leaves its entry on Node's stack of async ids, and Node aborts on finding that.
  const { emitWarning } = process;
  process.emitWarning = () => {};
  const asyncIds = require('internal/test/binding').internalBinding('async_wrap');
  process.emitWarning = emitWarning;
  asyncIds.async_hook_fields[asyncIds.constants.kCheck] = 0;

  for (const stream of [process.stdout, process.stderr]) stream._handle?.setBlocking?.(true);

  // Returns the names that a binding pattern declares.
  const namesIn = (pattern) => {
    if (!pattern) return [];
    if (pattern.type === 'Identifier') return [pattern.name];
    const { properties, elements, value, left, argument } = pattern;
    return (properties ?? elements ?? [value ?? left ?? argument]).flatMap(namesIn);
  };

  // Parses a cell. A syntax error's stack shows the line and the column.
  const parse = (code) => {
    try {
      return acorn.parse(code, {
        ecmaVersion: 'latest',
        allowAwaitOutsideFunction: true,
        allowImportExportEverywhere: true,
        allowHashBang: false,
      });
    } catch (error) {
      if (error.loc) {
        const line = code.split('\n')[error.loc.line - 1];
        error.stack = `${line}\n${' '.repeat(error.loc.column)}^\nSyntaxError: ${error.message}`;
      }
      throw error;
    }
  };

  // Turns a cell into the body of an async function whose declarations are assignments to globals, so that
  // they outlive it and can be made again. Lines stay where they were, for the sake of stack traces.
  const rewrite = (code) => {
    if (/^\s*\{[^]*\}\s*$/.test(code)) {
      try {
        parse(`(${code})`);
        code = `(${code})`;
      } catch {
        // It is a block, not an object.
      }
    }
    const program = parse(code);
    const edits = [];
    const names = [];
    const imports = [];
    let functions = '';
    const blank = (start, end) => code.slice(start, end).replace(/[^\n]/g, ' ');
    const replace = (start, end, text) => edits.push({ start, end, text });
    const insert = (at, text) => replace(at, at, text);
    const remove = ({ start, end }) => replace(start, end, `;${blank(start + 1, end)}`);
    const beforeSemicolon = ({ end }) => (code[end - 1] === ';' ? end - 1 : end);

    const rewriteDeclaration = (node, parent) => {
      const declared = node.declarations.flatMap(({ id }) => namesIn(id));
      const inLoopHead = parent.init === node || parent.left === node;
      names.push(...declared);
      replace(node.start, node.start + node.kind.length, inLoopHead ? '' : 'void (');
      for (const part of node.declarations) {
        visit(part, node);
        if (!part.init && node.kind === 'let') insert(part.end, ' = void 0');
      }
      if (inLoopHead) return;
      const seal = node.kind === 'const' ? `, $cell.seal(${JSON.stringify(declared)})` : '';
      replace(beforeSemicolon(node), node.end, `${seal});`);
    };

    const visit = (node, parent) => {
      if (/Function|StaticBlock/.test(node.type)) return;
      if (node.type === 'VariableDeclaration' && (node.kind === 'var' || parent === program)) {
        return rewriteDeclaration(node, parent);
      }
      if (node.type === 'AwaitExpression') insert(node.start + 'await'.length, ' $cell.gate(');
      for (const child of Object.values(node).flat()) {
        if (typeof child?.type !== 'string') continue;
        const gated = node.type === 'ForOfStatement' && node.await && child === node.body;
        if (gated) insert(child.start, '{ await $cell.gate(); ');
        visit(child, node);
        if (gated) insert(child.end, ' }');
      }
      if (node.type === 'AwaitExpression') insert(node.end, ')');
    };

    const last = program.body.findLast(({ type }) => type !== 'EmptyStatement');
    for (let node of program.body) {
      if (node.type === 'ExportNamedDeclaration' && node.declaration) {
        remove({ start: node.start, end: node.declaration.start });
        node = node.declaration;
      }
      if (node.type === 'ImportDeclaration') {
        const bindings = node.specifiers.map(({ type, local, imported }) => [
          local.name,
          type === 'ImportDefaultSpecifier' ? 'default' : (imported?.name ?? imported?.value),
        ]);
        imports.push([node.source.value, bindings]);
        names.push(...bindings.map(([name]) => name));
        remove(node);
      } else if (node.type === 'FunctionDeclaration') {
        functions += blank(functions.length, node.start) + code.slice(node.start, node.end);
        names.push(node.id.name);
        remove(node);
      } else if (node.type === 'ClassDeclaration') {
        names.push(node.id.name);
        insert(node.start, `${node.id.name} = `);
        visit(node, program);
        insert(node.end, ';');
      } else if (node === last && node.type === 'ExpressionStatement') {
        insert(node.start, 'return (');
        visit(node, program);
        insert(beforeSemicolon(node), ')');
      } else {
        visit(node, program);
      }
    }

    let body = '';
    let done = 0;
    for (const { start, end, text } of edits.sort((a, b) => a.start - b.start)) {
      body += code.slice(done, start) + text;
      done = end;
    }
    return { names, imports, functions, body: body + code.slice(done) };
  };

  const define = (name, how) =>
    Reflect.defineProperty(globals, name, { configurable: true, enumerable: true, ...how });

  // Makes these globals constant until a later cell declares them again.
  const seal = (names) => {
    for (const name of names) {
      const value = globals[name];
      define(name, {
        get: () => value,
        set() {
          throw new TypeError('Assignment to constant variable.');
        },
      });
    }
  };

  let running = null;

  // Runs a cell, and resolves to the value of its last expression.
  const run = async (code, cell) => {
    const { names, imports, functions, body } = rewrite(code);
    const source = `\n//# sourceURL=cell-${cell.count}`;
    // An interrupted cell stays for ever at the `await` that it had reached.
    const hold = () => (running === cell ? undefined : new Promise(() => {}));
    const gate = (value) => Promise.resolve(value).finally(hold);
    const main = evaluate(`(async ($cell) => {${body}\n})${source}`);
    for (const name of names) define(name, { value: globals[name], writable: true });
    for (const [specifier, bindings] of imports) {
      const module = await gate(import(specifier));
      for (const [name, exported] of bindings) {
        if (exported !== undefined && !(exported in module)) {
          throw new SyntaxError(`The module '${specifier}' has no export named '${exported}'`);
        }
        globals[name] = exported === undefined ? module : module[exported];
      }
    }
    evaluate(functions + source);
    return main({ gate, seal });
  };

  const isShallow = (value, depth = 0) =>
    typeof value !== 'object' ||
    (depth < MAX_DEPTH && Object.values(value ?? {}).every((item) => isShallow(item, depth + 1)));

  // Returns the `result` message for a cell's value, if it has one.
  const resultOf = (value) => {
    if (value === undefined) return undefined;
    const text = typeof value === 'string' ? value : inspect(value, { depth: 4 });
    const result = { type: 'result', is_main_result: true, text };
    try {
      if (Array.isArray(value) || Object.getPrototypeOf(value) === Object.prototype) {
        const json = JSON.parse(JSON.stringify(value));
        if (isShallow(json)) result.json = json;
      }
    } catch {
      // Cycles, big integers and `null` have only their text.
    }
    return result;
  };

  // Returns the `error` message for whatever a cell threw, without the kernel's own frames.
  const errorOf = (thrown) => {
    let name = 'Error';
    let value = 'The thrown value cannot be shown';
    let stack = '';
    try {
      if (types.isNativeError(thrown) || thrown instanceof Error) {
        [name, value, stack] = [thrown.name, thrown.message, thrown.stack ?? ''].map(String);
      } else {
        value = typeof thrown === 'string' ? thrown : inspect(thrown);
      }
    } catch {
      // A getter threw.
    }
    const kernelFrame = /^\s+at .*(\[eval\]|node:internal|node:events|eval \(<anon)/;
    const frames = stack.split('\n').filter((line) => !kernelFrame.test(line));
    const cut = (text) => text.slice(0, MAX_ERROR_TEXT);
    const traceback = cut(frames.join('\n') || `${name}: ${value}`);
    return { type: 'error', name: cut(name), value: cut(value), traceback };
  };

  // Puts a cell's environment variables back, and hands its outcome to the worker, unless it has ended.
  const finish = (cell, outcome) => {
    if (!cell || running !== cell) return;
    for (const [name, value] of cell.savedEnv) {
      if (value === undefined) delete process.env[name];
      else process.env[name] = value;
    }
    running = null;
    supervisor.postMessage({ outcome });
  };

  // Sets a request's environment variables, and starts its cell.
  const start = ({ code, variables, count }) => {
    const cell = { count, savedEnv: [] };
    running = cell;
    for (const variable of variables) {
      const name = variable.split('=', 1)[0];
      cell.savedEnv.unshift([name, process.env[name]]);
      process.env[name] = variable.slice(name.length + 1);
    }
    run(code, cell)
      .then(resultOf)
      .catch(errorOf)
      // One more turn, so that what the cell's settled promises print belongs to it.
      .then((outcome) => setImmediate(finish, cell, outcome));
  };

  supervisor.on('message', (message) => {
    if (message.exit) process.exit(0);
    if (!message.interrupt) return start(message);
    asyncIds.clearAsyncIdStack();
    finish(running, { type: 'error', name: 'KeyboardInterrupt', value: '', traceback: 'KeyboardInterrupt' });
    supervisor.postMessage({ answer: message.interrupt });
  });
  supervisor.on('error', (error) => {
    process.stderr.write(`The JavaScript kernel failed: ${error.stack}\n`);
    process.exit(1);
  });
  for (const event of ['uncaughtException', 'unhandledRejection']) {
    process.on(event, (error) => process.stderr.write(`Uncaught ${errorOf(error).traceback}\n`));
  }
}
