// Types for the JSDoc comments. This file is only for the type checker, and is not served.

/** What an element can hold. `null`, `undefined`, `false` and "" are left out, and arrays are flattened. */
type Child = Node | string | number | null | undefined | false | Child[];
/** A function is an event handler, or the `once` of `dom.js`. */
type Attributes = Record<string, string | number | boolean | null | undefined | ((event: Event) => unknown)>;

/** One visit to a page. */
interface Page {
  /** The run whose steps the connection must follow. */
  runId?: string;
  /** Reads what the page shows. It is called again whenever something may have changed. */
  load(): Promise<void>;
  /** Called about once a second, for what changes with no word from the controller. */
  tick?(): void;
  /** Called only after `load` has succeeded. */
  view(): { title: string; content: Child };
  /** Called once, after the first view is on the screen. */
  opened?(): void;
}

/** Something that a button does. The target is in `key` and `request`, so neither can change under a click. */
interface Action {
  key: string;
  label: string;
  /** Names the target, as in "step 2 of Release". */
  target: string;
  role: string;
  method: string;
  request(form: FormData): object;
  /** What the notice says afterwards, before the target. */
  done: string;
  isPrimary?: boolean;
  /** Without this the action is taken at once. */
  dialog?: { text: Child; fields?: () => Child; details?: () => Promise<Child> };
}

// The API's messages, as far as the pages use them; the `.proto` files explain each field. A time is an
// RFC 3339 string, a 64-bit number is a string of digits, and bytes are base64.

type Amount = { usdMicros: string; tokens: string };
type Cap = Partial<Amount>;
type Check = { command?: string; file?: string };
type Failure = { summary: string; hint: string; resetTime?: string };
type Token = { name: string; role: string; projects: string[] };
type ServerInfo = { caller: Token; local: boolean };

type Run = {
  id: string;
  project: string;
  title: string;
  state: string;
  reason: string;
  branch: string;
  spent: Amount;
  estimated: Amount;
  costIncomplete: boolean;
  budget?: Cap;
  createTime: string;
  endTime?: string;
  previousRunId: string;
  nextRunId: string;
  stepCount: number;
  finishedStepCount: number;
  warnings: { line: number; message: string }[];
  pauseRequested: boolean;
  interrupted: boolean;
  ending: boolean;
};
type RunCounts = { verifiedSteps: number; attempts: number; failedAttempts: number; canceledAttempts: number };

type AttemptSummary = { id: string; node: string; state: string; startTime: string; endTime?: string };
type Attempt = AttemptSummary & {
  provider: string;
  model: string;
  failure?: Failure;
  usage: { models: { tokens: Record<string, string> }[]; estimate?: Amount };
  costUsdMicros?: string;
  failedCheck?: Check;
  checkOutput: string;
  conflictingFiles: string[];
  progress?: { phase: string; toolCalls: string };
  mergeAttemptId: string;
};

type StepSummary = {
  index: number;
  id: string;
  title: string;
  kind: string;
  state: string;
  waitReason: string;
  attemptCount: number;
  attempts: AttemptSummary[];
};
type Step = {
  id: string;
  title: string;
  kind: string;
  state: string;
  after: string[];
  checks: Check[];
  verified: boolean;
  reason: string;
  wait?: { reason: string; detail: string; endTime?: string; budgetIsReserved: boolean };
  attempts: Attempt[];
  changedFiles: { path: string; existingTest: boolean }[];
  changedFileCount: number;
  savedWork?: object;
  notes: { message: string }[];
  lastReply: string;
  question: string;
  hasAgent: boolean;
};
type WholeStep = {
  step: Step;
  text: string;
  script: string;
  reply: string;
  messages: { text: string; question: string }[];
  projectChecks: string[];
};

type Activity = { kind: string; tool: string; text: string; result?: string; failed: boolean };
type Patch = { patch: string; unfinished: boolean; truncated: boolean; outdated: boolean };

type Point = { x: number; y: number };
type GraphBox = Point & { stepId: string; width: number; height: number };
type Graph = { width: number; height: number; boxes: GraphBox[]; lines: { points: Point[] }[] };

type FleetNode = {
  name: string;
  state: string;
  slots: number;
  runningAttempts: number;
  labels: Record<string, string>;
  offers: { name: string }[];
  sidelined: Record<string, Failure>;
  sidelinedUntil: Record<string, string>;
  signedOut: string[];
  unavailable?: Failure;
  system: string;
  containment: string[];
  version: string;
  lastSeenTime: string;
  drained: boolean;
  stopping: boolean;
  work: { attemptId: string; runId: string; stepId: string; title: string }[];
};
type Account = {
  name: string;
  runningAttempts: number;
  maxConcurrent?: number;
  parkedUntilTime?: string;
  parkedFor?: Failure;
  hasReadyNode: boolean;
};

type ProviderCap = { provider: string; hard: boolean };
type Budget = {
  scope: { project: string; provider: string; batch: string; runId: string; stepId: string; period: string };
  limit: Cap;
  spent: Amount;
  reserved: Amount;
  resetTime?: string;
  reached: boolean;
  waitingRuns: { id: string; title: string }[];
  needed?: Amount;
  caps: ProviderCap[];
  history: { dayTime: string; spent: Amount }[];
};
type Cost = { spent: Amount; estimatedUsdMicros: string; costIncomplete: boolean };
type SpendTotal = Cost & { name: string; requests: string };
type SpendOfDay = { dayTime: string; total: SpendTotal; providers: SpendTotal[] };
type Spend = {
  total: SpendTotal;
  days: SpendOfDay[];
  providers: SpendTotal[];
  models: SpendTotal[];
  projects: SpendTotal[];
  caps: ProviderCap[];
};

type Concern = {
  kind: string;
  runId: string;
  runTitle: string;
  runHasEnded: boolean;
  project: string;
  step?: Step;
  budget?: Budget;
  node: string;
  provider: string;
  detail: string;
};
type Concerns = { concerns: Concern[]; total: number };
type Overview = {
  runningRuns: number;
  pausedRuns: number;
  unfinishedSteps: number;
  nodes: number;
  readyNodes: number;
  busySlots: number;
  slots: number;
  projects: string[];
};
type Changes = { time: string; changed: boolean; run?: Run; counts?: RunCounts; steps: StepSummary[]; more: boolean };

/** What each call that reads answers with. A stream's entry is one of its messages. */
interface Replies {
  GetServerInfo: ServerInfo;
  GetOverview: Overview;
  GetStep: WholeStep;
  GetGraph: Graph;
  ListConcerns: Concerns;
  ListRuns: { runs: Run[]; nextPageToken: string };
  ListNodes: { nodes: FleetNode[]; nextPageToken: string };
  ListAccounts: { accounts: Account[]; nextPageToken: string };
  ListBudgets: { budgets: Budget[]; nextPageToken: string };
  SummarizeSpend: Spend;
  WatchChanges: Changes;
  ReadActivity: { entries: Activity[]; nextOffset: string };
  ReadDiff: Patch;
}
