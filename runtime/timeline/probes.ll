; Probes: functions that stand in for a plan's kernels and callees, and read the clock around the real ones.
; The executor and the drivers run them like any others, and so hold no code for profiling.
;
; probes.py adds @monotonic_clock, and an entry `@stub.N` for each kernel that a driver calls.

%Log = type {
  ptr,          ; 0: the %Probes, of which the first is for a driver's parallel loops
  i64,          ; 1: their number
  ptr,          ; 2: the %Spans, with room for one more for each thread than either limit allows
  i64,          ; 3: the number of spans after which only steps leave one
  i64,          ; 4: and after which none does
  i64,          ; 5: the number of spans so far
  i64           ; 6: the number that were left out
}
%Probe = type {
  ptr,          ; 0: the kernel, or the %Callee
  ptr,          ; 1: its stub, or null
  i64,          ; 2: the number of launches
  i64,          ; 3: their nanoseconds, but for those within a parallel loop
  i64,          ; 4: the nanoseconds of those within one
  i64           ; 5: the nanoseconds of all its tasks
}
; A probe's number, a task's or -1 for a launch, a thread, the start and the end.
%Span = type { i64, i64, i64, i64, i64 }
; What @timed_task needs of a launch: the number of its probe, its kernel and its arguments.
%Launch = type { i64, ptr, ptr }
; As in executor.ll. A driver reads only its two functions.
%Runtime = type { ptr, ptr, ptr, i64, ptr }

@log = global %Log zeroinitializer
; What a driver gets in the place of the executor's own.
@timed_runtime = global %Runtime { ptr @timed_fork, ptr null, ptr null, i64 0, ptr @timed_call_out }
@runtime = internal global ptr null
; Forks do not nest. This is not on the stack, which Ctrl-C unwinds while workers may still read it.
@launch = internal global %Launch zeroinitializer
@is_in_parallel_loop = internal global i1 false

declare i32 @clock_gettime(i32, ptr)
declare i64 @pthread_self()

; A kernel of one task. Its arguments are the %Runtime, a probe's number, the number of tasks, and then the step's.
define void @timed_step(ptr %args, i64 %task, ptr %scratch) nounwind {
  %own = load { ptr, i64, i64 }, ptr %args
  %runtime = extractvalue { ptr, i64, i64 } %own, 0
  %number = extractvalue { ptr, i64, i64 } %own, 1
  %tasks = extractvalue { ptr, i64, i64 } %own, 2
  %rest = getelementptr { ptr, i64, i64 }, ptr %args, i64 1
  store ptr %runtime, ptr @runtime
  store i1 false, ptr @is_in_parallel_loop
  %kernel = call ptr @target(i64 %number)
  call void @timed_launch(i64 %number, ptr %kernel, i64 %tasks, ptr %rest, i1 true)
  ret void
}

; As @fork_tasks. What is no stub is the body of a parallel loop.
define internal void @timed_fork(ptr %unused, ptr %function, i64 %tasks, ptr %args) nounwind {
entry:
  %probes = load ptr, ptr @log
  %count = load i64, ptr getelementptr (%Log, ptr @log, i64 0, i32 1)
  br label %each_probe
each_probe:
  %number = phi i64 [ 0, %entry ], [ %next, %compare ]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %compare, label %parallel_loop
compare:
  %stub.at = getelementptr %Probe, ptr %probes, i64 %number, i32 1
  %stub = load ptr, ptr %stub.at
  %found = icmp eq ptr %stub, %function
  %next = add i64 %number, 1
  br i1 %found, label %launch, label %each_probe
launch:
  %kernel = call ptr @target(i64 %number)
  call void @timed_launch(i64 %number, ptr %kernel, i64 %tasks, ptr %args, i1 false)
  ret void
parallel_loop:
  store i1 true, ptr @is_in_parallel_loop
  call void @timed_launch(i64 0, ptr %function, i64 %tasks, ptr %args, i1 false)
  store i1 false, ptr @is_in_parallel_loop
  ret void
}

; Forks through the executor, and so on its threads and with its work stealing.
define internal void @timed_launch(i64 %number, ptr %kernel, i64 %tasks, ptr %args, i1 %is_step) nounwind {
entry:
  %runtime = load ptr, ptr @runtime
  %fork = load ptr, ptr %runtime
  %is_one = icmp eq i64 %tasks, 1
  %start = call i64 @now()
  br i1 %is_one, label %one, label %several
one:
  call void %fork(ptr %runtime, ptr %kernel, i64 1, ptr %args)
  br label %exit
several:
  store i64 %number, ptr @launch
  store ptr %kernel, ptr getelementptr (%Launch, ptr @launch, i64 0, i32 1)
  store ptr %args, ptr getelementptr (%Launch, ptr @launch, i64 0, i32 2)
  call void %fork(ptr %runtime, ptr @timed_task, i64 %tasks, ptr @launch)
  br label %exit
exit:
  %time = call i64 @end_span(i64 %number, i64 -1, i64 %start, i1 %is_step)
  %busy = select i1 %is_one, i64 %time, i64 0
  call void @add(i64 %number, i64 2, i64 1)
  call void @add(i64 %number, i64 3, i64 %time)
  call void @add(i64 %number, i64 5, i64 %busy)
  ret void
}

define internal void @timed_task(ptr %launch.at, i64 %task, ptr %scratch) nounwind {
  %launch = load %Launch, ptr %launch.at
  %number = extractvalue %Launch %launch, 0
  %kernel = extractvalue %Launch %launch, 1
  %args = extractvalue %Launch %launch, 2
  %start = call i64 @now()
  call void %kernel(ptr %args, i64 %task, ptr %scratch)
  %time = call i64 @end_span(i64 %number, i64 %task, i64 %start, i1 false)
  call void @add(i64 %number, i64 5, i64 %time)
  ret void
}

; What a stub does. A driver calls one for each task of a launch that it does not fork.
define internal void @timed_in_place(i64 %number, ptr %args, i64 %task, ptr %scratch) nounwind {
  %kernel = call ptr @target(i64 %number)
  %start = call i64 @now()
  call void %kernel(ptr %args, i64 %task, ptr %scratch)
  %is_first = icmp eq i64 %task, 0
  call void @end_in_place(i64 %number, i64 %start, i1 %is_first)
  ret void
}

; As @call_out. The driver has been given a probe's number as the address of each callee.
define internal i1 @timed_call_out(i64 %number, ptr %words) nounwind {
  %runtime = load ptr, ptr @runtime
  %call_out.at = getelementptr %Runtime, ptr %runtime, i64 0, i32 4
  %call_out = load ptr, ptr %call_out.at
  %callee = call ptr @target(i64 %number)
  %start = call i64 @now()
  %has_returned = call i1 %call_out(ptr %callee, ptr %words)
  call void @end_in_place(i64 %number, i64 %start, i1 true)
  ret i1 %has_returned
}

define internal void @end_in_place(i64 %number, i64 %start, i1 %is_launch) nounwind {
  %time = call i64 @end_span(i64 %number, i64 -1, i64 %start, i1 false)
  %launches = zext i1 %is_launch to i64
  %is_nested = load i1, ptr @is_in_parallel_loop
  %field = select i1 %is_nested, i64 4, i64 3
  call void @add(i64 %number, i64 2, i64 %launches)
  call void @add(i64 %number, i64 %field, i64 %time)
  call void @add(i64 %number, i64 5, i64 %time)
  ret void
}

; Logs a span that ends now, if there is room, and gives its length.
define internal i64 @end_span(i64 %number, i64 %task, i64 %start, i1 %is_step) nounwind {
entry:
  %end = call i64 @now()
  %time = sub i64 %end, %start
  %field = select i1 %is_step, i64 4, i64 3
  %limit.at = getelementptr i64, ptr @log, i64 %field
  %limit = load i64, ptr %limit.at
  %count.at = getelementptr %Log, ptr @log, i64 0, i32 5
  %count = load atomic i64, ptr %count.at monotonic, align 8
  %has_room = icmp ult i64 %count, %limit
  br i1 %has_room, label %write, label %drop
write:
  %position = atomicrmw add ptr %count.at, i64 1 monotonic
  %spans = load ptr, ptr getelementptr (%Log, ptr @log, i64 0, i32 2)
  %span.at = getelementptr %Span, ptr %spans, i64 %position
  %thread = call i64 @pthread_self()
  %span.0 = insertvalue %Span poison, i64 %number, 0
  %span.1 = insertvalue %Span %span.0, i64 %task, 1
  %span.2 = insertvalue %Span %span.1, i64 %thread, 2
  %span.3 = insertvalue %Span %span.2, i64 %start, 3
  %span = insertvalue %Span %span.3, i64 %end, 4
  store %Span %span, ptr %span.at
  ret i64 %time
drop:
  atomicrmw add ptr getelementptr (%Log, ptr @log, i64 0, i32 6), i64 1 monotonic
  ret i64 %time
}

define internal ptr @target(i64 %number) nounwind {
  %probes = load ptr, ptr @log
  %probe = getelementptr %Probe, ptr %probes, i64 %number
  %target = load ptr, ptr %probe
  ret ptr %target
}

; Adds to a field of a probe.
define internal void @add(i64 %number, i64 %field, i64 %amount) nounwind {
  %probes = load ptr, ptr @log
  %probe = getelementptr %Probe, ptr %probes, i64 %number
  %total = getelementptr i64, ptr %probe, i64 %field
  atomicrmw add ptr %total, i64 %amount monotonic
  ret void
}

define internal i64 @now() nounwind {
  %time.at = alloca { i64, i64 }
  %clock = load i32, ptr @monotonic_clock
  call i32 @clock_gettime(i32 %clock, ptr %time.at)
  %time = load { i64, i64 }, ptr %time.at
  %seconds = extractvalue { i64, i64 } %time, 0
  %fraction = extractvalue { i64, i64 } %time, 1
  %whole = mul i64 %seconds, 1000000000
  %total = add i64 %whole, %fraction
  ret i64 %total
}
