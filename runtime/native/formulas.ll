; The calculator: works out the sizes of one call, from the instructions that formulas.py writes.

%Instruction = type {
  i32,          ; 0: the operation, numbered as in formulas.py
  i32,          ; 1: the word that takes the result
  i32,          ; 2: the word that is the left operand
  i32           ; 3: the word that is the right operand
}

declare { i64, i1 } @llvm.sadd.with.overflow.i64(i64, i64)
declare { i64, i1 } @llvm.smul.with.overflow.i64(i64, i64)

; Runs %count instructions on %words. Gives 1, or stops and gives 0 if a result does not fit 64 bits.
define i64 @calculate(ptr %instructions, i64 %count, ptr %words) nounwind {
entry:
  %end = getelementptr %Instruction, ptr %instructions, i64 %count
  br label %each
each:
  %at = phi ptr [ %instructions, %entry ], [ %next, %keep ]
  %more = icmp ult ptr %at, %end
  br i1 %more, label %fetch, label %done
fetch:
  %result.number.at = getelementptr %Instruction, ptr %at, i64 0, i32 1
  %left.number.at = getelementptr %Instruction, ptr %at, i64 0, i32 2
  %right.number.at = getelementptr %Instruction, ptr %at, i64 0, i32 3
  %operation = load i32, ptr %at
  %left.number = load i32, ptr %left.number.at
  %right.number = load i32, ptr %right.number.at
  %left.at = getelementptr i64, ptr %words, i32 %left.number
  %right.at = getelementptr i64, ptr %words, i32 %right.number
  %left = load i64, ptr %left.at
  %right = load i64, ptr %right.at
  switch i32 %operation, label %keep [
    i32 1, label %add
    i32 2, label %multiply
    i32 3, label %divide
    i32 4, label %clamp
  ]
add:
  %sum.checked = call { i64, i1 } @llvm.sadd.with.overflow.i64(i64 %left, i64 %right)
  %sum = extractvalue { i64, i1 } %sum.checked, 0
  %sum.overflows = extractvalue { i64, i1 } %sum.checked, 1
  br i1 %sum.overflows, label %overflow, label %keep
multiply:
  %product.checked = call { i64, i1 } @llvm.smul.with.overflow.i64(i64 %left, i64 %right)
  %product = extractvalue { i64, i1 } %product.checked, 0
  %product.overflows = extractvalue { i64, i1 } %product.checked, 1
  br i1 %product.overflows, label %overflow, label %keep
divide:
  ; A divisor is 0 only where the array that it describes is empty, and then any quotient will do.
  %positive = icmp sgt i64 %right, 0
  %divisor = select i1 %positive, i64 %right, i64 1
  ; Flipping the bits of a negative dividend, and then of its quotient, rounds down.
  %sign = ashr i64 %left, 63
  %dividend = xor i64 %left, %sign
  %magnitude = udiv i64 %dividend, %divisor
  %quotient = xor i64 %magnitude, %sign
  br label %keep
clamp:
  %above = icmp sgt i64 %left, %right
  %capped = select i1 %above, i64 %right, i64 %left
  %below = icmp slt i64 %capped, 1
  %clamped = select i1 %below, i64 1, i64 %capped
  br label %keep
keep:
  %result = phi i64 [ %left, %fetch ], [ %sum, %add ], [ %product, %multiply ], [ %quotient, %divide ], [ %clamped, %clamp ]
  %result.number = load i32, ptr %result.number.at
  %result.at = getelementptr i64, ptr %words, i32 %result.number
  store i64 %result, ptr %result.at
  %next = getelementptr %Instruction, ptr %at, i64 1
  br label %each
overflow:
  ret i64 0
done:
  ret i64 1
}
