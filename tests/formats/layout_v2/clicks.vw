1 2 'a |user u1 |words 7:0.5 cat |n price:3.5
-1 'b |user u2 |words dog
